"""The PTX front end: `parser.parse` reads a module and `translate.translate` turns it into C."""
