"""The actors: state that tasks, threads and loops share.

Each actor has three layers. The public class (`lookup_table`, `variable`, `vocabulary`) turns a
call into a message. The `mailbox` applies messages one at a time. The store (`table_store`,
`variable_store`, `vocabulary_store`) holds the contents, and its methods are the messages.
"""
