"""What the trainer does about a faulty step or a run that blows up."""
