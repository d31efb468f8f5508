"""Compaction for code with no event loop and no store."""

import ebbtide

manager = ebbtide.ContextManager(max_tokens=4_000, keep_turns=5)
for number in range(30):
    manager.add_message({"role": "user", "content": f"Question {number}. " + "Here is some detail. " * 40})
    manager.add_message({"role": "assistant", "content": f"Answer {number}."})
    if manager.needs_compression():
        result = manager.compress()
        print(f"Saved {result.tokens_saved} tokens with {', '.join(result.applied_strategies)}.")

print(f"{len(manager.get_messages())} messages and {manager.get_token_count()} tokens are left.")
