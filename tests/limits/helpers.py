import asyncio

import httpx


def now():
    return round(asyncio.get_running_loop().time(), 6)


def refusal(status=429, **headers):
    request = httpx.Request("GET", "http://127.0.0.1/")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = httpx.Response(status, headers=headers, request=request)
    return httpx.HTTPStatusError(str(status), request=request, response=response)


async def events(stream):
    """Each element, or the text of the error in its place."""
    found = []
    while True:
        try:
            found.append(await anext(stream))
        except StopAsyncIteration:
            return found
        except Exception as error:
            found.append(str(error))


async def read(dataset, **options):
    async with dataset.open(**options) as stream:
        return await events(stream)


class DeadLetters(list):
    """An `on_error` that a checkpoint can hold."""

    def __call__(self, error, element):
        self.append(element)

    def state_dict(self):
        return {"elements": self[:]}

    def load_state_dict(self, state):
        self[:] = state["elements"]
