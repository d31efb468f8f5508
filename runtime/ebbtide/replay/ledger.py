"""Keeps one side's score: the runtime's or the baseline's."""

from dataclasses import dataclass

from .cache import Charge
from .report import share


@dataclass
class Ledger:
    write_price: float
    bill: float = 0.0
    tokens: int = 0
    read: int = 0
    peak: int = 0

    def enter(self, charge: Charge) -> None:
        self.bill += charge.cost(self.write_price)
        self.tokens += charge.tokens
        self.read += charge.read
        self.peak = max(self.peak, charge.tokens)

    @property
    def hit_ratio(self) -> float:
        return share(self.read, self.tokens)
