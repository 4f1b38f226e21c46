"""Says what has kept a replay from doing as the user's own run did."""

from collections.abc import Collection

from workbench.replay.gpu import shortage_of_gpu_memory
from workbench.replay.run import Replay

_NO_NETWORK = (
    "The replay tried to use the network, which is closed to it. The option --allow-network opens it. "
    "Every request in the replayed code is then made again."
)
TRIED_THE_NETWORK = (
    "Something in the replay tried to connect in vain. If your code needs the network, see --allow-network."
)


def remarks_on(run: Replay, failed_cells: Collection[int]) -> list[str]:
    """Tell what may be why a replay went wrong, such as an earlier cell that failed there and had not for the user."""
    failures = [failure for failure in run.earlier_errors if failure.cell not in failed_cells]
    said = [f"Before that, In[{failure.cell}] failed in the replay with {failure.error}" for failure in failures]
    if run.tried_the_network and not run.missed_the_network:
        said.append(TRIED_THE_NETWORK)
    return said


def obstacles(run: Replay) -> list[str]:
    """Tell what a replay that went wrong was denied: a file, the network or memory. More cells would not mend those."""
    said = []
    if run.refusal is not None and run.has_failed_otherwise:
        told = "" if run.refusal == run.error else f", and this one was told: {run.refusal.removesuffix('.')}"
        said.append(f"A replay may not change your files{told}.")
    if run.missed_the_network:
        said.append(_NO_NETWORK)
    if run.ran_out_of_memory:
        said += ["The replay ran out of memory.", *shortage_of_gpu_memory()]
    return said
