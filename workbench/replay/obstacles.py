"""Says what has kept a replay from doing as the user's own run did."""

from collections.abc import Collection

from workbench.replay.gpu import shortage_of_gpu_memory
from workbench.replay.run import Replay

NO_NETWORK = (
    "The replay tried to use the network, which is closed to it. The option --allow-network opens it. "
    "Every request in the replayed code is then made again."
)


def new_errors(run: Replay, failed_cells: Collection[int]) -> list[str]:
    """Tell of the earlier cells that failed in a replay, and had not failed for the user."""
    failures = [failure for failure in run.earlier_errors if failure.cell not in failed_cells]
    return [f"Before that, In[{failure.cell}] failed in the replay with {failure.error}" for failure in failures]


def obstacles(run: Replay) -> list[str]:
    """Tell what a replay that went wrong was denied: a file, the network or memory. More cells would not mend those."""
    said = []
    if run.refusal is not None and run.has_failed_otherwise:
        told = "" if run.refusal == run.error else f", and this one was told: {run.refusal.removesuffix('.')}"
        said.append(f"A replay may not change your files{told}.")
    if run.missed_the_network:
        said.append(NO_NETWORK)
    if run.ran_out_of_memory:
        said += ["The replay ran out of memory.", *shortage_of_gpu_memory()]
    return said
