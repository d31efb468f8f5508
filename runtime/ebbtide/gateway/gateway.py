"""The gateway's door: decides whether a call is managed, and under which settings."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import structs

from ebbtide_actors.model.errors import Error, InvalidMessage
from ebbtide_actors.model.events import PassedThrough
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import RejectedSummary, Summarizer, SummaryJob

from ..conversation.settings import UnknownWindow
from ..conversation.stored_settings import Settings
from ..formats.fields import figure
from ..formats.normalize import checked_id, decoded
from ..providers.catalog import UNKNOWN, find_provider
from ..providers.rules import Rules
from ..runtime import Runtime
from .branches import Branches, Known
from .dialects import dialect_of
from .dialects.base import Dialect
from .dialects.openai_chat import openai_error
from .exchange import Exchange, status_of
from .http import MAX_BODY_BYTES, NAME_HEADER, Answer, Call, Send, for_upstream

if TYPE_CHECKING:
    import httpx2

_DEFAULT_POLICY = Policy()
_CLOSED = ("anthropic", "openai", "gemini")
_PARSE_INLINE = 4_000_000  # bytes
_LEAST_OUTPUT = 1_024  # beside a budget for thinking


class Gateway:
    """Keeps any caller of a provider's API inside its window. The caller sends its whole history, as ever.

    Args:
        runtime: An open runtime.
        window: The context window in tokens. By default each model's.
        policy: When to compact, and how much to keep.
        provider: Its name, where the URL does not tell, as behind a proxy.
        rules: What the server demands, where ebbtide does not know it.
        summarize: Has the upstream's own model write summaries, with the caller's credential. Otherwise the
            runtime's summariser does, if it has one.

    Raises:
        ValueError: `window` is not a positive number.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        window: int | None = None,
        policy: Policy = _DEFAULT_POLICY,
        provider: str | None = None,
        rules: Rules | None = None,
        summarize: bool = False,
    ) -> None:
        if window is not None and (not isinstance(window, int) or window <= 0):
            raise ValueError("window must be a positive number of tokens")
        self._runtime, self._provider, self._summarize = runtime, provider, summarize
        self._window, self._policy, self._rules = window, policy, _with_prefill(rules or Rules())
        self._known: Known = {}

    def async_client(self, **options: Any) -> "httpx2.AsyncClient":
        """For an async SDK's `http_client=`. `options` are httpx2's, such as `proxy` or `headers`."""
        from .in_process import async_client

        return async_client(self._answer, options)

    def client(self, **options: Any) -> "httpx2.Client":
        """For a sync SDK's `http_client=`, on any thread but the runtime's. `options` are httpx2's."""
        from .in_process import sync_client

        return sync_client(self._answer, self._runtime._token, options)

    async def _answer(self, call: Call, send: Send) -> Answer:
        """What `send` raises goes through."""
        kind, name = dialect_of(call.method, call.path), call.header(NAME_HEADER)
        forward = structs.replace(call, headers=for_upstream(call.headers))
        if len(call.body) > MAX_BODY_BYTES:
            return too_large(call)
        if not kind:
            return await send(forward)
        try:
            sessions = self._runtime._sessions
            if not (reason := _why_sealed(call)):
                is_small = len(call.body) < _PARSE_INLINE
                dialect = (
                    kind(forward) if is_small else await sessions.supervisor.workers.bulk.run(kind, forward)
                )
                if not (reason := dialect.why_unmanaged()):
                    return await self._manage(dialect, name and checked_id(name, NAME_HEADER), send)
        except UnknownWindow:
            reason = "the model's window is unknown"
        except Error as error:
            return refusal(call, status_of(error), str(error))
        sessions.supervisor.publish(PassedThrough(name, reason))
        return await send(forward)

    async def _manage(self, dialect: Dialect, name: str, send: Send) -> Answer:
        asked, messages = dialect.parts()
        summarizer = _by_upstream(dialect, send) if self._summarize else self._runtime._summarizer
        try:
            session = await self._runtime._sessions.open(
                "", self._settings(asked, dialect), {}, summarizer=summarizer
            )
        except (TypeError, LookupError, AttributeError):
            raise InvalidMessage("body: a field has a shape that this API does not take") from None
        dialect.hides = session.wire.answers_recall
        branches = Branches(session, messages, dialect.call.scope(), name, self._known)
        return await Exchange(dialect, branches, send).run()

    def _settings(self, asked: Settings, dialect: Dialect) -> Settings:
        is_hour = self._policy.cache_ttl == "auto" and dialect.wants_hour_cache
        return structs.replace(
            asked,
            provider=self._provider or _provider(dialect.call, asked.model),
            window=self._window,
            options=_within(asked, dialect, self._window) if self._window else asked.options,
            policy=structs.replace(self._policy, cache_ttl="1h") if is_hour else self._policy,
            rules=self._rules,
        )


def refusal(call: Call, status: int, message: str) -> Answer:
    """In the shape of the API that was called."""
    kind = dialect_of(call.method, call.path)
    body = (kind.error if kind else openai_error)(status, f"ebbtide: {message}")
    headers = [("content-type", "application/json"), *[("x-should-retry", "false")] * (status == 500)]
    return Answer(status, headers, msgspec.json.encode(body))


def too_large(call: Call) -> Answer:
    return refusal(call, 413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def _why_sealed(call: Call) -> str | None:
    if call.header("content-encoding") not in ("", "identity"):
        return "its body is compressed"
    return "its body is signed" if call.header("authorization").startswith("AWS4-") else None


def _with_prefill(rules: Rules) -> Rules:
    """A caller that ends its list on a reply means that."""
    return structs.replace(rules, prefill=True) if rules.prefill is None else rules


def _provider(call: Call, model: str) -> str | None:
    """None for an unknown host that serves a closed model: a proxy, behind which the maker's rules hold."""
    is_proxy = (
        find_provider(call.origin, model, False) is UNKNOWN
        and find_provider(None, model, False).name in _CLOSED
    )
    return None if is_proxy else call.origin


def _within(asked: Settings, dialect: Dialect, window: int) -> Any:
    """Frameworks ask for the model's largest output, which may be more than all of a smaller window."""
    options = dict(asked.options)
    least = figure(options, "thinking", "budget_tokens") + _LEAST_OUTPUT if "thinking" in options else 0
    for key in dialect.format.output_keys:
        if figure(options, key) > window // 2:
            options[key] = min(options[key], max(window // 4, least))
    return options


def _by_upstream(dialect: Dialect, send: Send) -> Summarizer:
    path, query = dialect.unstreamed()
    headers = [pair for pair in dialect.call.headers if "idempoten" not in pair[0] and pair[0] != "accept"]
    call, format = Call("POST", dialect.call.origin, path, query, headers, b""), dialect.format
    omitted = dialect.omitted  # so that the compactor, which keeps this function, does not keep the body

    async def summarize(job: SummaryJob) -> Any:
        fields = format.body_fields(job.params) | {format.messages_key: job.params[format.messages_key]}
        body = {key: value for key, value in fields.items() if key not in omitted}
        answer = await send(structs.replace(call, body=msgspec.json.encode(body)))
        text = await answer.read()
        if answer.status != 200:
            raise RejectedSummary(f"the upstream answered {answer.status}")
        return decoded(text)

    return summarize
