"""The deciding half of ebbtide: five actors and their rules, with no wire format, database or SDK."""
