"""The hotel's room inventory, as an MCP server on stdio."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel


class Room(BaseModel):
    room_id: str
    view: str
    nightly_rate: int


class Rooms(BaseModel):
    rooms: list[Room]


class Reservation(BaseModel):
    reservation_id: str
    booking_id: str
    room_id: str
    status: str


ROOMS = [
    Room(room_id="rm_118", view="garden", nightly_rate=140),
    Room(room_id="rm_412", view="sea", nightly_rate=210),
    Room(room_id="rm_507", view="sea", nightly_rate=260),
]

server = MCPServer("rooms", log_level="WARNING")
reservations: list[Reservation] = []


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_rooms(view: str, check_in: str, check_out: str) -> Rooms:
    """List the rooms with a view (sea or garden) that are free between two dates."""
    return Rooms(rooms=[room for room in ROOMS if room.view == view])


@server.tool()
def reserve_room(booking_id: str, room_id: str) -> Reservation:
    """Reserve a room for a booking. Each call makes a new reservation."""
    if all(room.room_id != room_id for room in ROOMS):
        raise ToolError(f"there is no room {room_id}")
    reservation_id = f"rs_{7001 + len(reservations)}"
    reservation = Reservation(reservation_id=reservation_id, booking_id=booking_id, room_id=room_id, status="confirmed")
    reservations.append(reservation)
    return reservation


if __name__ == "__main__":
    server.run()
