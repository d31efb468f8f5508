"""A PDF comes from anybody: its pages are counted off the loop, within a bound, and in silence."""

import base64
import io
import logging
import struct
import sys
import tracemalloc
import zlib

import anyio
import pypdf
import pytest

from support import HANG, Agent

pytestmark = pytest.mark.anyio
PAGE = 560  # tokens, on Gemini
CATALOG, LEAF = b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Page/MediaBox[0 0 9 9]>>"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def branch(kids, count):
    return b"<</Type/Pages/Kids[%s]/Count %d>>" % (b" ".join(b"%d 0 R" % kid for kid in kids), count)


def tree(pages):
    """Objects numbered from 1, with the pages under two branches."""
    left, right = range(5, 5 + pages // 2), range(5 + pages // 2, 5 + pages)
    return [
        CATALOG,
        branch([3, 4], pages),
        branch(left, len(left)),
        branch(right, len(right)),
        *[LEAF] * pages,
    ]


def classic(objects):
    file, table = b"%PDF-1.4\n", b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    size = len(objects) + 1
    end = b"xref\n0 %d\n%strailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n"
    return file + end % (size, table, size, len(file))


def packed(objects, compress=zlib.compress):
    """Every object inside one compressed stream, as most programs write them. pypdf only reads these."""
    index, bodies, count = b"", b"", len(objects)
    for number, body in enumerate(objects, 1):
        index += b"%d %d " % (number, len(bodies))
        bodies += body + b"\n"

    def stream(number, keys, data):
        return b"%d 0 obj\n<<%s/Length %d>>\nstream\n%s\nendstream\nendobj\n" % (
            number,
            keys,
            len(data),
            data,
        )

    head, keys = b"%PDF-1.5\n", b"/Type/ObjStm/N %d/First %d/Filter/FlateDecode" % (count, len(index))
    file = head + stream(count + 1, keys, compress(index + bodies))
    rows = [(0, 0, 65535), *((2, count + 1, at) for at in range(count)), (1, len(head), 0), (1, len(file), 0)]
    table = b"".join(struct.pack(">BIH", *row) for row in rows)
    xref = stream(count + 2, b"/Type/XRef/Size %d/W[1 4 2]/Root 1 0 R" % (count + 3), table)
    return file + xref + b"startxref\n%d\n%%%%EOF\n" % len(file)


def written(pages, edit=lambda writer: None, **options):
    writer, file = pypdf.PdfWriter(**options), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    edit(writer)
    writer.write(file)
    return file.getvalue()


def bookmarks(writer):
    """An outline has a /Count too."""
    for number in range(30):
        writer.add_outline_item(title=f"Section {number}", page_number=0)


def bomb(data):
    """Half a megabyte that inflates to 512 MiB."""
    deflater = zlib.compressobj()
    head = deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH)
    return head + (deflater.compress(b" " * (1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)) * 512


SOUND = {
    "one page": lambda: written(1),
    "many pages": lambda: written(120),
    "bookmarks": lambda: written(3, bookmarks),
    "encrypted": lambda: written(4, lambda writer: writer.encrypt("", "owner", algorithm="RC4-128")),
    "pages added in an update": lambda: written(2, fileobj=io.BytesIO(written(3)), incremental=True),
    "a tree": lambda: classic(tree(9)),
    "an object stream": lambda: packed(tree(11)),
}
HOSTILE = {
    "text": lambda: b"CONFIDENTIAL plans, and no PDF at all.",
    "a header and text": lambda: b"%PDF-1.4\nCONFIDENTIAL\nstartxref\n9\n%%EOF",
    "broken objects": lambda: classic([CATALOG, b"<</Type/Pages/Kids[CONFIDENTIAL]/A 1/A (CONFIDENTIAL)>>"]),
    "cut short": lambda: packed(tree(11))[:150],
    "a broken stream": lambda: packed(tree(11), lambda data: b"CONFIDENTIAL"),
    "a cycle": lambda: classic([CATALOG, branch([3], 1), branch([2], 1)]),
    "a deep tree": lambda: classic([CATALOG, *(branch([n + 3] * 2, 1) for n in range(40)), LEAF]),
    "an endless number": lambda: classic([CATALOG, b"<</Type/Pages/Count %s>>" % (b"9" * 5_000)]),
    "unclosed streams": lambda: (
        b"%PDF-1.5\n" + b"1 0 obj<</Type/ObjStm/Filter/FlateDecode>>stream\n" * 40_000
    ),
    "unclosed objects": lambda: b"%PDF-1.5\n" + b"<</Type/Pages" * 150_000,
}


async def tokens_of(runtime, document):
    agent = await Agent.open(
        runtime, "gemini", model="gemini-3-pro-preview", window=1_000_000, system=None, tools=[]
    )
    part = {"inlineData": {"mimeType": "application/pdf", "data": base64.b64encode(document).decode()}}
    with anyio.fail_after(HANG):
        await agent.chat.append({"role": "user", "parts": [part]})
        return (await agent.chat.status()).tokens


@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
async def test_pages_are_counted_as_pypdf_counts_them_but_without_it(runtime, monkeypatch, make):
    document = make()
    pages = len(pypdf.PdfReader(io.BytesIO(document)).pages)
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert await tokens_of(runtime, document) == pytest.approx(pages * PAGE, abs=25)


@pytest.mark.parametrize("make", HOSTILE.values(), ids=HOSTILE)
async def test_a_bad_file_is_taken_at_some_price_and_in_silence(runtime, caplog, capfd, make):
    caplog.set_level(logging.DEBUG)
    assert await tokens_of(runtime, make()) >= PAGE
    assert "CONFIDENTIAL" not in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert capfd.readouterr() == ("", "")


async def test_a_compression_bomb_is_not_inflated(runtime):
    document = packed(tree(3), bomb)
    await Agent.open(runtime, id="imports")
    tracemalloc.start()
    try:
        assert await tokens_of(runtime, document) >= PAGE
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 128 << 20


async def test_even_a_small_file_is_read_off_the_loop(runtime):
    """These pages cannot be counted without inflating, and a profile function sees its own thread only."""
    document, called = packed(tree(2)), set()
    sys.setprofile(lambda frame, event, function: event == "c_call" and called.add(function.__name__))
    try:
        tokens = await tokens_of(runtime, document)
    finally:
        sys.setprofile(None)
    assert tokens == pytest.approx(2 * PAGE, abs=25)
    assert "decompress" not in called
