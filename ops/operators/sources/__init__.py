"""The sources that read from memory, from iterators and from queues."""
