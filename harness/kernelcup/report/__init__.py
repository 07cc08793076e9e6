"""Everything that is shown or written for people and for other tools. Names and messages stay text."""
