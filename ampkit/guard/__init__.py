"""The guarded optimizer step. It needs only torch. Start reading at step.py."""
