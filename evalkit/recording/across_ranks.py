"""One profile from those of all ranks."""

from evalkit.distributed.mailbox import Mailbox
from evalkit.report.profile import Profile, record_of
from evalkit.timing.assemble import with_ranks


def with_every_rank(profile: Profile) -> Profile:
    """Every rank must call this. Rank 0 gets a lane for each, and the others keep their own."""
    box = Mailbox.next("profile")
    if box.rank:
        box.put(str(box.rank), record_of(profile))
        return profile
    others = [(rank, box.receive(str(rank), sender=rank)) for rank in range(1, box.world_size)]
    return Profile(with_ranks(record_of(profile), others))
