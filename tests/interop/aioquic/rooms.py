"""Has aioquic clients join two rooms of the example relay, and checks who hears whom."""

import asyncio
import sys
from contextlib import AsyncExitStack

from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.events import DatagramFrameReceived, QuicEvent

# The even ones share a room, and so do the odd ones.
MEMBERS = 24


class Member(QuicConnectionProtocol):
    heard: set[int]

    async def join(self, room: bytes) -> None:
        self.heard = set()
        reader, writer = await self.create_stream()
        writer.write(room)
        writer.write_eof()
        await reader.read()

    def say(self, number: int) -> None:
        self._quic.send_datagram_frame(bytes([number]) * 200)
        self.transmit()

    def quic_event_received(self, event: QuicEvent) -> None:
        if isinstance(event, DatagramFrameReceived):
            if event.data != event.data[:1] * 200:
                sys.exit("a datagram came changed")
            self.heard.add(event.data[0])
        super().quic_event_received(event)


def roommates(number: int) -> set[int]:
    return set(range(number % 2, MEMBERS, 2)) - {number}


async def main(host: str, port: int, name: str, authority: str) -> None:
    settings = QuicConfiguration(
        alpn_protocols=["relay"], server_name=name, max_datagram_frame_size=1200
    )
    settings.load_verify_locations(authority)
    async with AsyncExitStack() as stack:
        members: list[Member] = []
        for number in range(MEMBERS):
            dial = connect(host, port, configuration=settings, create_protocol=Member)
            member = await stack.enter_async_context(dial)
            assert isinstance(member, Member)
            await member.join(b"odd" if number % 2 else b"even")
            members.append(member)
        # A datagram may be lost, so they speak until all are heard.
        while any(it.heard != roommates(n) for n, it in enumerate(members)):
            for number, member in enumerate(members):
                if strangers := member.heard - roommates(number):
                    sys.exit(f"member {number} heard {strangers}")
                member.say(number)
            await asyncio.sleep(0.1)
        print("everyone heard the whole room, and nobody else")
        for member in members:
            member.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4]))
