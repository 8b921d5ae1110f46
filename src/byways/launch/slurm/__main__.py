"""The entry point of a workload's Slurm jobs.

`head FOLDER` runs the head, `slice FOLDER INDEX` runs one slice's workers, and `sweep FOLDER`
cancels the slices after the head has died.
"""

import logging
import sys
from pathlib import Path

from byways.base import logs, process
from byways.base.errors import BywaysError
from byways.launch.local.folder import Folder
from byways.launch.slurm.commands import ENDED_STATUS
from byways.launch.slurm.head import run_head
from byways.launch.slurm.slices import run_slice, sweep


def main(part: str, path: str, index: str = "") -> int:
    process.configure_logging(f"{part} {index}".strip(), "info")
    folder = Folder(Path(path))
    try:
        if part == "head":
            status = run_head(folder)
        else:
            status = run_slice(folder, int(index)) if part == "slice" else sweep(folder)
        return status and ENDED_STATUS
    except BywaysError as error:
        logs.say(part, logging.ERROR, str(error))
    except Exception:
        logging.getLogger("byways.launch.slurm").exception("this job has failed")
    return ENDED_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
