"""The guarded step. Private, apart from `ampkit.StepGuard`."""
