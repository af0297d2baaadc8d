"""What a check reports, about a recording or a policy."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One problem. An episode with an "error" should be left out of training.

    Attributes:
        frames: Where it occurs in an episode, if it is local.
        joint: The (feature, column) that shows it, if there is one.
    """

    check: str
    severity: Literal["error", "warning"]
    message: str
    frames: range | None = None
    joint: tuple[str, int] | None = None

    def to_dict(self) -> dict[str, str]:
        return {"check": self.check, "severity": self.severity, "message": self.message}


type EpisodeFindings = dict[int, list[Finding]]  # by episode index


def find_faulty_episodes(findings: EpisodeFindings) -> list[int]:
    return sorted(index for index, entries in findings.items() if any(entry.severity == "error" for entry in entries))
