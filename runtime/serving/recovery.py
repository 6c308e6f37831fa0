"""Coming back after an instance's process is killed.

Triton does not restart one, but in its poll mode it loads a model again whose file has changed.
"""

import os
import subprocess
import threading
from pathlib import Path

WATCH = 'read -r done || touch -c "$0"'
LOOK_SECONDS = 1.0


class Recovery:
    def __init__(self, model_file: Path) -> None:
        self.at_work = threading.Lock()
        """Hold it for each request."""
        self._file, self._as_loaded, self._closed = model_file, model_file.stat(), threading.Event()
        # Its input ends without a line if this process dies.
        self._watcher = subprocess.Popen(["sh", "-c", WATCH, model_file], stdin=subprocess.PIPE)
        if b"poll" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes():
            threading.Thread(target=self._leave_with_the_others, daemon=True).start()

    def _leave_with_the_others(self) -> None:
        """Triton never unloads the instances beside a dead one, so they would keep their memory."""
        while not self._closed.wait(LOOK_SECONDS):
            if self._was_touched():
                with self.at_work:
                    self.close()
                    os._exit(0)

    def _was_touched(self) -> bool:
        try:
            now = self._file.stat()
        except OSError:
            return False
        return now.st_ino == self._as_loaded.st_ino and now.st_mtime_ns != self._as_loaded.st_mtime_ns

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._watcher.communicate(b"done\n")
