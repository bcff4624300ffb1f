"""Makes the API reference show a docstring's examples as code, not as nested quotations."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?m)^>>> .*(\n.+)*", r"```\n\g<0>\n```", obj.docstring.value
            )
