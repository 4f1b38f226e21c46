"""Does what a long recording needs now and then: it drops dead references, walks new graphs and thins the trace."""

from workbench.capture import compat, thinning
from workbench.capture.live import deep_graphs
from workbench.capture.live.tensors import Bookmark
from workbench.capture.parts import Parts, RecorderPart
from workbench.trace.tables import COLUMNS


class PeriodicTasks(RecorderPart):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._walked_tensors = Bookmark()
        self._thin_at = max(thinning.THIN_AT, 2 * self._log.nbytes())
        self._nodes_at_last_walk = self._graphs.nodes.end()
        self._backwards_at_last_walk = 0
        self._edges_at_last_walk = self._edge_count()
        self._is_first_walk = True

    def run(self) -> None:
        """Do whichever of the tasks are due."""
        self._graphs.live_tensors.drop_dead()
        with compat.no_torch_function():
            self.walk_new_graphs()
            if self._size() > self._thin_at and not self._position.enclosing_sites:
                thinning.thin(self._log, self._graphs, ongoing=True)
                self._thin_at = 0
                self._edges_at_last_walk = self._edge_count()
                self._put_off_thinning(max(thinning.THIN_AT, 2 * self._log.nbytes()))

    def walk_new_graphs(self) -> None:
        """Once there are many new nodes, walk the graphs that no backward has walked, so that they are safe to free too."""
        new_nodes = self._graphs.nodes.end() - self._nodes_at_last_walk
        if new_nodes <= deep_graphs.SAFE_DEPTH:
            return
        self._nodes_at_last_walk += new_nodes
        size = self._size()
        roots = self._graphs.live_tensors.roots(since=self._walked_tensors)
        self._graphs.nodes.walk(roots, revisit=False, with_saves=self._is_first_walk)
        backwards = self._log.notes.backward_count
        edges = self._edge_count()
        if backwards == self._backwards_at_last_walk and 2 * (edges - self._edges_at_last_walk) > new_nodes:
            # These nodes went into one growing graph, of which thinning could drop nothing.
            self._put_off_thinning(size + thinning.THIN_AT)
        self._backwards_at_last_walk = backwards
        self._edges_at_last_walk = edges
        self._is_first_walk = False

    def _size(self) -> int:
        return self._log.nbytes() + self._graphs.nodes.nbytes()

    def _edge_count(self) -> int:
        return len(self._log.rows["edges"]) // len(COLUMNS["edges"])

    def _put_off_thinning(self, until_size: int) -> None:
        self._thin_at = min(max(self._thin_at, until_size), thinning.LIMIT)
