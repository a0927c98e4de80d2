"""From audio files to frames: `files` finds the bytes, `decode` the samples, `convert` and `extract` the rest."""
