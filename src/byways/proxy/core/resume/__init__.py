"""`--resume`: records a run in storage, and skips what an earlier run has recorded there."""
