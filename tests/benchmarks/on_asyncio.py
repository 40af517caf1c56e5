import asyncio


async def run_together(functions):
    return await asyncio.gather(*(function() for function in functions))
