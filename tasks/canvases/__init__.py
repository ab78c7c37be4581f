"""What follows a guarded task: links, chains, errbacks, chords and replacements."""
