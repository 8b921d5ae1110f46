"""What `--resume` stores. `docs/resume.md` describes this format, which later releases must read."""

LAST_SNAPSHOT_SECONDS = 600.0
"""The longest that a proxy takes for its last snapshot, after SIGTERM."""
