"""From text in any script to symbols."""
