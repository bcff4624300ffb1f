"""The settings at which the peers do best, where those are the same for every job."""

import aiostream
import tensorflow as tf


def tf_settings(build):
    """`build(size)` gives a tf.data.Dataset. It is raced with its autotuning off and on."""

    def setting(autotune):
        def prepare(size):
            options = tf.data.Options()
            options.autotune.enabled = autotune
            return build(size).with_options(options).as_numpy_iterator

        return prepare

    return [setting(False), setting(True)]


def plainly(start):
    """The setting for a peer that needs no preparation: `start(size)` gives the results."""
    return lambda size: lambda: start(size)


async def from_aiostream(source: aiostream.core.Stream):
    async with source.stream() as results:
        async for result in results:
            yield result


def synchronously(results):
    """Read an iterable that is of both kinds as a plain one."""
    yield from results


def from_spdl(builder, threads=2):
    pipeline = builder.add_sink(256).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline
