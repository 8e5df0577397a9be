"""The trainer. Start reading at trainer.py for a step, and at run.py for a whole run."""
