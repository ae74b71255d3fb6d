"""The answers to one need: which offer is best, and why each other candidate is not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hotshoe.errors import NoOfferError
from hotshoe.spec import Need, Offer, Refusal


@dataclass(frozen=True)
class Choice:
    """One decision, as `doctor` shows it."""

    need: str
    details: str
    plugin: str | None
    """None when no offer was taken."""
    offer: str | None
    batch_invariant: bool
    passed_over: tuple[str, ...]
    """The other candidates, each with its reason."""


class Contest:
    def __init__(
        self,
        need: Need[Any],
        answers: Sequence[tuple[str, Offer[Any] | Refusal]],
        forced: str | None,
    ) -> None:
        self.need = need
        self.forced = forced
        self.offers: list[tuple[str, Offer[Any]]] = []
        self.passed_over: list[str] = []
        for plugin, answer in answers:
            if isinstance(answer, Refusal):
                self.passed_over.append(f"{plugin}: {answer.reason}")
            elif forced not in (None, plugin):
                self.passed_over.append(f"{plugin}: {forced} is forced")
            else:
                self.offers.append((plugin, answer))
        if forced and all(plugin != forced for plugin, _ in answers):
            self.passed_over.append(f"{forced}: it has no offer for this, or none on this device")
        self.offers.sort(key=best_first)

    def plugin_of(self, offer: Offer[Any]) -> str:
        return next(plugin for plugin, other in self.offers if other is offer)

    def drop(self, offer: Offer[Any], reason: str) -> None:
        self.passed_over.append(f"{self.plugin_of(offer)}: {reason}")
        self.offers = [bid for bid in self.offers if bid[1] is not offer]

    def choice(self, offer: Offer[Any]) -> Choice:
        outscored = [
            f"{plugin}: outscored, {other.score:g} to {offer.score:g}"
            for plugin, other in self.offers
            if other is not offer
        ]
        return Choice(
            self.need.name,
            self.need.describe(),
            self.plugin_of(offer),
            offer.name,
            offer.batch_invariant,
            (*self.passed_over, *outscored),
        )

    def keep_only(self, name: str) -> None:
        for _, offer in self.offers:
            if name not in ("auto", offer.name):
                self.drop(offer, f"it offers {offer.name}, not {name}")

    def error(self, absences: Sequence[str]) -> NoOfferError:
        label = need_label(self.need.name, self.need.describe())
        who = f"{self.forced} is forced, but cannot" if self.forced else "no plugin can"
        reasons = "; ".join([*self.passed_over, *absences]) or "`hotshoe doctor` lists the plugins"
        return NoOfferError(f"{who} supply the {label}. {reasons}")


def best_first(bid: tuple[str, Offer[Any]]) -> tuple[float, str, str]:
    """Names break ties, so that load order never decides."""
    plugin, offer = bid
    return -offer.score, plugin, offer.name


def need_label(name: str, details: str) -> str:
    return f"{name} [{details}]" if details else name
