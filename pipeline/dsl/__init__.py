"""The methods of `Dataset`, one family a file. Each checks its arguments and adds a plan node."""
