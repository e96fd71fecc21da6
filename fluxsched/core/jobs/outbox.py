"""The decisions that have been made and not yet handed over."""

from typing import Any

from fluxsched.core.model.decisions import Decision, Remember


class Outbox(list[Decision]):
    def remember(self, key: str, value: Any) -> None:
        self.append(Remember(key, value))

    def forget(self, key: str) -> None:
        self.append(Remember(key, None))
