"""What a validator has cost training and spared it, and why it could not win."""

from dataclasses import dataclass

from evalkit.base.text import counted, seconds


@dataclass
class Tally:
    """Each time is in seconds."""

    shared_device: str = ""  # the GPU that training uses too
    passes: int = 0
    skipped: int = 0
    validating: float = 0.0
    without_a_core: float = 0.0  # a part of `validating`
    copying: float = 0.0  # one of training's pauses
    waiting: float = 0.0  # the other
    late_start: float = 0.0  # from the first step until the process was ready

    @property
    def paused(self) -> float:
        return self.copying + self.waiting

    @property
    def verdict(self) -> str:
        if not self.passes:
            return "Nothing has been validated yet."
        left_out = f", without {counted(self.skipped, 'skipped step')}" if self.skipped else ""
        hidden = f"So {seconds(self.validating - self.paused)} of them ran beside training."
        return (
            f"Training paused for {seconds(self.paused)}, and {counted(self.passes, 'validation')} "
            f"took {seconds(self.validating)} in the background{left_out}. "
            f"{self.obstacle or hidden}"
        )

    @property
    def obstacle(self) -> str:
        """Why validating in place would do about as well. Empty if it would not."""
        if self.without_a_core > self.validating / 4:
            return (
                f"No core was free: they waited {seconds(self.without_a_core)} for one, so this "
                "can be slower than validating in place. Leave them a core."
            )
        if self.shared_device:
            return (
                f"They shared {self.shared_device} with training, so they win only while training "
                "leaves it idle. Pass a spare GPU as device=."
            )
        if self.paused < self.validating / 2:
            return ""
        starting = min(self.late_start, self.waiting)
        causes = {
            "for its process to start. Validate in place in a run this short.": starting,
            "for copies of the model and the data. Validate in place.": self.copying,
            "for scores. Train for longer between validations.": self.waiting - starting,
        }
        cause = max(causes, key=causes.__getitem__)
        gain = "wins little" if self.paused < self.validating else "loses time"
        return f"That {gain}, as training waited {seconds(causes[cause])} {cause}"
