"""tf.data's input pipelines, lookup tables and variables for asyncio, without TensorFlow."""
