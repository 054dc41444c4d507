"""Tasks, references and harnesses that the tests share."""
