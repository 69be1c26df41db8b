"""Follows plans word by word on the CPU, the way the kernels do."""

import itertools
import math

import numpy as np

from jax_na._attention.backends.cuda.patch.columns import PADDING_COLUMN
from jax_na._attention.backends.cuda.patch.plan import make_plan
from jax_na._attention.backends.cuda.patch.problem import MAX_JOB_LENGTH
from jax_na._attention.backends.cuda.patch.records import Course, CourseTile, Job, TileClass
from jax_na._runtime.cuda.records import size_of


def unpack(packed):
    return np.stack([packed >> 20, packed >> 10 & 1023, packed & 1023], -1)


class Walker:
    def __init__(self, problem, tiling):
        plan = make_plan(problem, tiling)
        self.pitch = problem.slab_pitch(tiling.uses_tma)
        self.axes, self.plan, self.words = (
            plan.record.axis,
            plan.record,
            plan.words.astype(np.int64),
        )
        self.jobs = self.read(self.plan.jobs_at, self.plan.jobs, size_of(Job) // 4)
        self.patch = [1 << axis.log_patch for axis in self.axes]
        self.rows = np.indices(self.patch).reshape(3, -1).T

    def read(self, at, *shape):
        assert at + math.prod(shape) <= len(self.words)
        return self.words[at : at + math.prod(shape)].reshape(shape)

    def tile_class(self, a, number):
        size = size_of(TileClass) // 4
        return TileClass(*self.read(self.axes[a].classes_at + size * number, size))

    def footprint(self, classes, slab, patch):
        """The columns' cells in the slab, and [16, columns] table entries; -1 where masked."""
        begin, shape, corner = [], 0, 0
        for axis, tile, s, p in zip(self.axes, classes, slab, patch, strict=True):
            first, end = self.read(tile.spans_at + 2 * p, 2)
            origin = s * axis.slab + axis.is_swept * first
            begin.append(max(first, origin))
            shape += self.words[axis.shapes_at + max(min(end, origin + axis.slab) - begin[-1], 0)]
            corner = corner * axis.slab + begin[-1] - origin
        first, steps = self.read(self.plan.shapes_at + 2 * shape, 2)
        assert steps <= self.plan.most_steps
        packed = self.read(self.plan.coordinates_at + 16 * first, 16 * steps)
        visible = packed != PADDING_COLUMN
        entry = self.plan.rpb_size // 2 + self.read(self.plan.entries_at + 16 * first, 16 * steps)
        for a, (axis, tile) in enumerate(zip(self.axes, classes, strict=True)):
            row = patch[a] * self.patch[a] + self.rows[:, a]
            window = self.read(tile.windows_at, axis.patches * self.patch[a], 2)[row]
            column = begin[a] + unpack(packed)[:, a]
            visible = visible & (window[:, :1] <= column) & (column < window[:, 1:])
            entry = entry + (tile.lead + begin[a] - row[:, None]) * axis.rpb_step
        units = self.read(self.plan.addresses_at + 32 * first, steps, 32)[:, :16].ravel() >> 16
        return corner + units // (self.pitch // 16), np.where(visible, entry, -1)

    def stencil(self, classes, slab, patch):
        parts = zip(self.axes, classes, slab, patch, strict=True)
        number = sum(self.words[t.kinds_at + s * axis.patches + p] for axis, t, s, p in parts)
        kinds = np.unravel_index(number, [axis.kinds for axis in self.axes])
        examples = [
            self.read(x.examples_at + 3 * k, 3) for x, k in zip(self.axes, kinds, strict=True)
        ]
        numbers, slab, patch = zip(*examples, strict=True)
        return self.footprint([self.tile_class(a, n) for a, n in enumerate(numbers)], slab, patch)[
            1
        ]

    def origins(self, classes, first, stride, length):
        assert 1 <= length <= MAX_JOB_LENGTH
        shape = [self.plan.batch, *(tile.tiles for tile in classes)]
        batch, *tiles = np.unravel_index(first + stride * np.arange(length), shape)
        parts = (self.read(c.tiles_at, c.tiles, 2)[t] for c, t in zip(classes, tiles, strict=True))
        return sum(parts) + batch[:, None] * [self.plan.rows, self.plan.columns]

    def pairs(self):
        """[row token, column token, table entry] of every pair that is not masked."""
        slab_tokens = self.read(self.plan.slab_tokens_at, self.plan.slab_tokens)
        found = []
        for job in self.jobs:
            classes = [self.tile_class(a, job[a]) for a in range(3)]
            origins = self.origins(classes, *job[3:6])
            for slab, patch in itertools.product(
                np.ndindex(*(tile.slabs for tile in classes)),
                np.ndindex(*(axis.patches for axis in self.axes)),
            ):
                cells, entries = self.footprint(classes, slab, patch)
                if self.plan.stencils:
                    np.testing.assert_array_equal(self.stencil(classes, slab, patch), entries)
                begin = np.multiply(slab, [axis.slab for axis in self.axes])
                loaded = begin + unpack(slab_tokens[cells]) < [tile.halo for tile in classes]
                assert loaded.all(), "a footprint reads shared memory that nothing wrote"
                columns = (begin + unpack(slab_tokens[cells])) @ [
                    axis.column_step for axis in self.axes
                ]
                in_halo = begin + unpack(slab_tokens[cells])
                laps = (in_halo < [t.before for t in classes]) * 1 - (
                    in_halo >= [t.until for t in classes]
                )
                columns = columns + laps @ [axis.period for axis in self.axes]
                rows = np.multiply(patch, self.patch) + self.rows
                inside = (rows < [tile.rows for tile in classes]).all(1)
                assert (entries[~inside] < 0).all()
                rows = rows @ [axis.row_step for axis in self.axes]
                r, c = np.nonzero(entries >= 0)
                parts = origins[:, :1] + rows[r], origins[:, 1:] + columns[c], entries[r, c]
                found.append(np.stack(np.broadcast_arrays(*parts), -1).reshape(-1, 3))
        return np.concatenate(found)


class SweepWalker(Walker):
    def __init__(self, problem, tiling):
        super().__init__(problem, tiling)
        self.tiling, self.swept = tiling, problem.first_axis
        self.cell_steps = np.array(tiling.cell_steps(problem))

    def pairs(self):
        return np.concatenate([x for job in self.jobs for x in self.pairs_of_job(job)])

    def pairs_of_job(self, job):
        (first, stride, length, skipped), course = job[3:7], Course(*job[-size_of(Course) // 4 :])
        classes = [self.tile_class(a, job[a]) for a in range(3)]
        laps, places = np.divmod(skipped + np.arange(length), course.tiles)
        origins = self.origins(classes, first, stride, laps[-1] + 1)[laps]
        tiles = self.read(course.tiles_at, course.tiles, size_of(CourseTile) // 4)[places]
        tiles = [CourseTile(*tile) for tile in tiles]
        firsts = laps * course.buffers + [tile.first_buffer for tile in tiles]
        starts = origins[:, 1] + [tile.column for tile in tiles]
        for warp in range(self.tiling.warps):
            kept = dict.fromkeys(range(course.slabs), 0)
            for item, slab in itertools.product(range(length), range(course.slabs)):
                tile, lines = tiles[item], self.tiling.buffer_lines
                word = self.words[tile.visits_at + slab * self.tiling.warps + warp] % 2**32
                least, end = firsts[item] + [word & 255, word >> 8 & 255]
                run = slab * bool(self.tiling.summed_steps)  # the rpb pass has one for each slab
                assert kept[run] <= least and end - least <= self.tiling.buffers
                assert end <= firsts[item] + tile.buffers
                kept[run] = least
                cells, entries, rows = self.visit(classes, course, warp, word >> 16 & 31)
                plane, in_plane = np.divmod(cells, self.cell_steps[0])
                place = np.stack([plane, *np.divmod(in_plane, self.cell_steps[1])], 1)
                line = firsts[item] * lines + (word >> 21) + place[:, self.swept]
                assert ((least <= line // lines) & (line // lines < end)).all()
                # Each buffer is filled for the last item that starts in or before it.
                owner = np.searchsorted(firsts, line // lines, "right") - 1
                place[:, self.swept] = line - firsts[owner] * lines
                place[:, self.swept] += run * self.tiling.slab[self.swept]
                columns = starts[owner] + place @ [axis.column_step for axis in self.axes]
                r, c = np.nonzero(entries >= 0)
                assert (rows[r] < tile.row_limit).all()
                yield np.stack(
                    [origins[item, 0] + tile.row + rows[r], columns[c], entries[r, c]], 1
                )

    def visit(self, classes, course, warp, kind):
        own = np.array(np.unravel_index(warp, [axis.patches for axis in self.axes]))
        classes, slab, patch = [*classes], [0, 0, 0], own.copy()
        number, slab[self.swept], patch[self.swept] = self.read(course.examples_at + 3 * kind, 3)
        classes[self.swept] = self.tile_class(self.swept, number)
        rows = (own * self.patch + self.rows) @ [axis.row_step for axis in self.axes]
        return self.footprint(classes, slab, patch)[0], self.stencil(classes, slab, patch), rows
