"""A gr.Blocks that works around two faults of Gradio: lost stream updates and retained sessions."""

import asyncio
from datetime import datetime
from typing import Any

import gradio as gr

UPDATE_KEY = "__type__"  # marks a gr.update, or an output that a yield omits
RECONNECT_SECONDS = 600.0  # a visitor may only have lost the network


class Blocks(gr.Blocks):
    def handle_streaming_diffs(
        self, block_fn: Any, data: list[Any], session_hash: Any, run: Any, final: bool, *args: Any,
        **kwargs: Any,
    ) -> list[Any]:  # fmt: skip
        """Gradio's client applies a diff to the previous value in place, even while that value
        waits to be rendered. A diff to or from a gr.update would erase it, so those are sent whole.
        """
        values = list(data)
        diffs = super().handle_streaming_diffs(
            block_fn, data, session_hash, run, final, *args, **kwargs
        )
        return [
            [["replace", [], value]] if not final and _erases_update(value, diff) else diff
            for value, diff in zip(values, diffs, strict=True)
        ]

    async def expire_session(self, request: gr.Request) -> None:
        """Free a departed visitor's session, unless they return within RECONNECT_SECONDS."""

        def delete_session() -> None:
            last_use = sessions.time_last_used.get(key)
            if last_use and (datetime.now() - last_use).total_seconds() > RECONNECT_SECONDS / 2:
                with sessions.lock:
                    del sessions.session_data[key], sessions.time_last_used[key]

        sessions, key = self.state_holder, str(request.session_hash)
        asyncio.get_running_loop().call_later(RECONNECT_SECONDS, delete_session)


def _erases_update(value: object, diff: Any) -> bool:
    if diff is value or not diff:  # the first value of a stream is sent as it is
        return False
    is_update = isinstance(value, dict) and UPDATE_KEY in value
    return is_update or any(path == [UPDATE_KEY] for _, path, _ in diff)
