"""The operators, a family a file. Each `Op` stands beside the stage that runs it."""
