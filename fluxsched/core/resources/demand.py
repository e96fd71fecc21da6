"""What jobs have asked of GPUs lately."""

from typing import Any


class Demand:
    def observe(self, needs: object) -> None:
        pass

    def state(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        pass
