"""Copies of a program's state, so that code written for one engine or rank runs any number of them."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, DTypeLike, Shaped

from jaxsim.event_loop.machine import Machine, Memory, Part


class Bank:
    """`size` copies of some parts' registers and memories. The program sees the copy that was last selected.

    A bank of one costs nothing.
    """

    def __init__(self, machine: Machine, size: int) -> None:
        self.machine, self.size = machine, size
        self._index_cell = machine.new_cell(0) if size > 1 else None
        self._tables: list[tuple[list[int], Memory]] = []

    @property
    def index(self) -> Array:
        """The selected copy."""
        return jnp.int64(0) if self._index_cell is None else self.machine.cells[self._index_cell]

    def memory(self, initial: Shaped[Array, "rows ..."]) -> Memory:
        """A memory of which every copy has its own."""
        return Memory(self.machine, initial) if self.size == 1 else _BankedMemory(self, initial)

    def hold(self, *parts: Part | None) -> None:
        """Give every copy its own registers for these parts, starting from their present values."""
        if self.size == 1:
            return
        cells = [cell for part in parts if part is not None for cell in part.register_cells.values()]
        for is_float, dtype in (True, jnp.float64), (False, jnp.int64):
            if alike := [cell for cell in cells if (self.machine.cells[cell].dtype == float) == is_float]:
                self._tables.append((alike, Memory(self.machine, jnp.tile(self._row(alike, dtype), (self.size, 1)))))

    def select(self, index: Array) -> None:
        """Save the selected copy's registers, and load those of copy `index`."""
        # Saving and loading the same copy costs less than the branch that would spare it.
        for cells, table in self._tables:
            table[self.index] = self._row(cells, table.array.dtype)
            for cell, value in zip(cells, jnp.unstack(table[index]), strict=True):
                self.machine.assign(cell, value)
        if self._index_cell is not None:
            self.machine.assign(self._index_cell, index)

    def values(self, part: Part, register: str) -> Shaped[Array, " size"]:
        """One register in every copy, once the program has ended."""
        (cell,) = (cell for each, cell in part.register_cells.items() if each.name == register)
        selected = self.machine.cells[cell]
        for cells, table in self._tables:
            if cell in cells:
                return table.array[:, cells.index(cell)].at[self.index].set(selected)
        return selected[None]

    def _row(self, cells: list[int], dtype: DTypeLike) -> Array:
        return jnp.stack([self.machine.cells[cell].astype(dtype) for cell in cells])


class _BankedMemory(Memory):
    def __init__(self, bank: Bank, initial: Shaped[Array, "rows ..."]) -> None:
        super().__init__(bank.machine, jnp.tile(initial, (bank.size, *(1,) * (initial.ndim - 1))))
        self.bank, self.rows = bank, len(initial)

    def row_of(self, index: ArrayLike) -> ArrayLike:
        return self.bank.index * self.rows + index
