"""Private. What a rank writes down, what is concluded from it, and the formats of both."""
