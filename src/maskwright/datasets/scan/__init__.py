"""Reading every file once, and keeping a few facts about it."""
