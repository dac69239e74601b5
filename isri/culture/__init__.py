"""The cultural bias suite: its cases, their scores, and the diagnosis of each category."""
