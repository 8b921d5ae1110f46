"""Every instruction that a worker may be given."""

from byways.link import instructions, storage
from byways.link.colocated import ColocatedInstruction
from byways.link.frames import Decoder

Order = instructions.Instruction | storage.Instruction | ColocatedInstruction
decode_orders = Decoder(Order)
