"""A replay needs as much GPU memory as the program did, while the user's process still holds its own."""

import sys
from typing import Any

from workbench.findings.words import size


def shortage_of_gpu_memory() -> list[str]:
    """Return a sentence for each GPU on which less memory is free than this process has needed at its peak."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    said = []
    for device in range(torch.cuda.device_count()):
        needed = torch.cuda.max_memory_allocated(device)
        if not needed:
            continue  # asking how much is free would take memory there
        free, _ = torch.cuda.mem_get_info(device)
        if free < needed:
            torch.cuda.empty_cache()  # no tensor is in that memory
            free, _ = torch.cuda.mem_get_info(device)
        if free < needed:
            said.append(
                f"This process still holds {size(torch.cuda.memory_reserved(device))} on GPU {device}, which leaves "
                f"{size(free)} for the replay. Your code has needed up to {size(needed)}. "
                "To make room, move your model to the CPU or delete it, or use a smaller batch."
            )
    return said
