"""Finding, reading and checking the songs of a corpus."""
