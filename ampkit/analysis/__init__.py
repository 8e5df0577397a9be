"""Looking into a run after the fact: replay and audit. Private."""
