// The level-by-level traversal behind the sort and reachability, and the kernels that prepare it.
// gpu.py launches them; cpu.py does the same work, and can take over between two levels.
//
// Blocks are one-dimensional and a multiple of the warp size. Every loop strides over the whole grid,
// because a cooperative launch may have only as many blocks as the GPU holds at once.

#include <cooperative_groups.h>

#define KERNEL extern "C" __global__ void __launch_bounds__(512, 2)

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// Edges that a lane has in flight at once. This also divides the traffic on the queue's one counter.
constexpr unsigned BURST = 4;
constexpr unsigned MANY = ~0u;
constexpr int NO_NODE = -1;
constexpr int UNREACHED = -1;
constexpr unsigned SCRATCH_WORDS = 32;

// A run of one hub's edges.
struct Piece {
    unsigned begin, end;
};

struct Graph {
    const unsigned* offsets;
    const int* successors;
    int* waiting;
    int* levels;
    int* queue;
    Piece* pieces;
    unsigned piece_size;
};

// What one round added to the queue and to the list of pieces, and the edges of those nodes.
struct Tally {
    unsigned nodes, pieces, edges;
};

// The current level is queue[head:tail], and the next one so far is queue[tail:end].
// Each thread keeps its own copy, and all in a team agree after every round.
// The counts of edges leave out hubs, and are exact only for a level whose nodes fit one block.
struct Progress {
    unsigned head, tail, end, level, pieces, edges, next_edges;
};

// Zeroed before each launch.
struct Scratch {
    Progress reached;  // The host reads this.
    Progress after_narrow_stretch;
    Tally grid_tallies[3], block_tallies[3];
};
static_assert(sizeof(Scratch) <= SCRATCH_WORDS * sizeof(unsigned), "gpu.py allocates SCRATCH_WORDS");

__device__ inline unsigned lane() { return threadIdx.x % WARP; }
__device__ inline unsigned thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline unsigned threads_in_grid() { return gridDim.x * blockDim.x; }

struct WholeGrid {
    Tally* tallies;
    unsigned turn;
    // Neighbouring warps lie in different blocks, so that a modest level spreads over many SMs.
    __device__ unsigned warp() const { return threadIdx.x / WARP * gridDim.x + blockIdx.x; }
    __device__ unsigned warps() const { return threads_in_grid() / WARP; }
    __device__ void sync() const { cooperative_groups::this_grid().sync(); }
};

struct OneBlock {
    Tally* tallies;
    unsigned turn;
    __device__ unsigned warp() const { return threadIdx.x / WARP; }
    __device__ unsigned warps() const { return blockDim.x / WARP; }
    __device__ void sync() const { __syncthreads(); }
};

// The sum of `value` over this lane and those before it.
__device__ inline unsigned running_sum(unsigned value) {
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const unsigned earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// The lanes of a warp that hold the same node. Their leader does one atomic for all of them, since atomics
// on one address run one after the other, and the edges of a hub would pile up there.
struct Peers {
    unsigned lanes;
    bool holds_node;
    __device__ explicit Peers(int node)
        : lanes(__match_any_sync(ALL_LANES, node)), holds_node(node != NO_NODE) {}
    __device__ int count() const { return __popc(lanes); }
    __device__ int rank() const { return __popc(lanes & ((1u << lane()) - 1)); }
    __device__ unsigned leader() const { return __ffs(lanes) - 1; }
    __device__ bool leads() const { return holds_node && rank() == 0; }
};

// Appends the nodes of a whole warp with one atomic, and returns where they begin, or MANY if there are none.
// All lanes call it together.
__device__ inline unsigned append(const int (&nodes)[BURST], int* queue, unsigned* length) {
    unsigned places[BURST];
    unsigned total = 0;
#pragma unroll
    for (unsigned i = 0; i < BURST; ++i) {
        const unsigned holders = __ballot_sync(ALL_LANES, nodes[i] != NO_NODE);
        places[i] = total + __popc(holders & ((1u << lane()) - 1));
        total += __popc(holders);
    }
    if (total == 0) return MANY;
    unsigned start = 0;
    if (lane() == 0) start = atomicAdd(length, total);
    start = __shfl_sync(ALL_LANES, start, 0);
#pragma unroll
    for (unsigned i = 0; i < BURST; ++i) {
        if (nodes[i] != NO_NODE) queue[start + places[i]] = nodes[i];
    }
    return start;
}

__device__ inline void count_edges(const int (&nodes)[BURST], const Graph& graph, Tally* tally) {
    unsigned edges = 0;
#pragma unroll
    for (unsigned i = 0; i < BURST; ++i) {
        const unsigned own = nodes[i] == NO_NODE ? 0 : graph.offsets[nodes[i] + 1] - graph.offsets[nodes[i]];
        if (own <= graph.piece_size) edges += own;
    }
    edges = running_sum(edges);
    if (lane() == WARP - 1) atomicAdd(&tally->edges, edges);
}

// An edge arrives at each of the nodes, and those that waited for no other join the next level.
__device__ inline void arrive(int (&nodes)[BURST], const Graph& graph, const Progress& at, Tally* tally) {
    int arrivals[BURST], waited[BURST];
#pragma unroll
    for (unsigned i = 0; i < BURST; ++i) {
        const Peers peers(nodes[i]);
        arrivals[i] = peers.count();
        waited[i] = peers.leads() ? atomicSub(&graph.waiting[nodes[i]], arrivals[i]) : 0;
    }
#pragma unroll
    for (unsigned i = 0; i < BURST; ++i) {
        if (waited[i] <= 0 || waited[i] > arrivals[i]) nodes[i] = NO_NODE;
    }
    // Only the first nodes of a level pay for counting their edges; with more, it is wide anyway.
    if (append(nodes, graph.queue + at.end, &tally->nodes) < blockDim.x) count_edges(nodes, graph, tally);
}

// The first lane whose running sum is greater than `rank`, by bisection; the last lane if none is.
__device__ inline unsigned owner_of(unsigned rank, unsigned sum) {
    unsigned owner = 0;
#pragma unroll
    for (unsigned step = WARP / 2; step > 0; step /= 2) {
        if (__shfl_sync(ALL_LANES, sum, owner + step - 1) <= rank) owner += step;
    }
    return owner;
}

// Each lane brings a run of edges, of any length, and the warp follows them all in equal shares.
__device__ inline void follow(Piece run, const Graph& graph, const Progress& at, Tally* tally) {
    const unsigned sum = running_sum(run.end - run.begin);
    const unsigned total = __shfl_sync(ALL_LANES, sum, WARP - 1);
    const unsigned edge_minus_rank = run.end - sum;  // May wrap; adding a rank wraps it back.
    for (unsigned first = 0; first < total; first += BURST * WARP) {
        int nodes[BURST];
#pragma unroll
        for (unsigned i = 0; i < BURST; ++i) {
            nodes[i] = NO_NODE;
            if (first + i * WARP >= total) continue;
            const unsigned rank = first + i * WARP + lane();
            const unsigned edge = rank + __shfl_sync(ALL_LANES, edge_minus_rank, owner_of(rank, sum));
            if (rank < total) nodes[i] = graph.successors[edge];
        }
        arrive(nodes, graph, at, tally);
    }
}

// A hub would hold up its warp, so its edges are cut into pieces for all warps to share next round.
__device__ inline void put_off(Piece row, const Graph& graph, Tally* tally) {
    const unsigned count = (row.end - row.begin + graph.piece_size - 1) / graph.piece_size;
    Piece* piece = graph.pieces + atomicAdd(&tally->pieces, count);
    for (unsigned begin = row.begin; begin < row.end; begin += graph.piece_size) {
        *piece++ = Piece{begin, min(begin + graph.piece_size, row.end)};
    }
}

template <class Team>
__device__ void expand_level(const Team& team, const Graph& graph, const Progress& at, Tally* tally) {
    // A level of few nodes may have many edges, so it is spread over as many warps as there are.
    const unsigned share = min((at.tail - at.head + team.warps() - 1) / team.warps(), WARP);
    for (unsigned first = at.head + team.warp() * share; first < at.tail; first += team.warps() * share) {
        Piece row{0, 0};
        if (lane() < share && first + lane() < at.tail) {
            const int node = graph.queue[first + lane()];
            row = Piece{graph.offsets[node], graph.offsets[node + 1]};
            graph.levels[node] = at.level;
        }
        if (row.end - row.begin > graph.piece_size) {
            put_off(row, graph, tally);
            row.end = row.begin;
        }
        follow(row, graph, at, tally);
    }
}

template <class Team>
__device__ void expand_pieces(const Team& team, const Graph& graph, const Progress& at, Tally* tally) {
    for (unsigned index = team.warp(); index < at.pieces; index += team.warps()) {
        const Piece piece = graph.pieces[index];
        for (unsigned first = piece.begin; first < piece.end; first += BURST * WARP) {
            int nodes[BURST];
#pragma unroll
            for (unsigned i = 0; i < BURST; ++i) {
                const unsigned edge = first + i * WARP + lane();
                nodes[i] = edge < piece.end ? graph.successors[edge] : NO_NODE;
            }
            arrive(nodes, graph, at, tally);
        }
    }
}

// A level takes one round, or two if it has hubs. One barrier a round needs three tallies: while this
// round's is counted up, a slow thread may still be reading the last one's, so the third is cleared.
template <class Team>
__device__ void run_round(Team& team, const Graph& graph, Progress& at) {
    Tally* tally = &team.tallies[team.turn];
    team.turn = (team.turn + 1) % 3;
    if (thread_in_grid() == 0) team.tallies[team.turn] = Tally{0, 0, 0};
    if (at.pieces == 0) {
        expand_level(team, graph, at, tally);
    } else {
        expand_pieces(team, graph, at, tally);
    }
    team.sync();
    at.end += tally->nodes;
    at.next_edges += tally->edges;
    at.pieces = tally->pieces;
    if (at.pieces == 0) at = Progress{at.tail, at.end, at.end, at.level + 1, 0, at.next_edges, 0};
}

__device__ inline bool goes_on(const Progress& at, unsigned stop_level) {
    return at.head < at.tail && at.level < stop_level;
}

// One block takes a round whose edges it gets through in about two bursts, as it does one piece a warp.
__device__ inline bool fits_one_block(const Progress& at) {
    if (at.pieces > 0) return at.pieces <= blockDim.x / WARP;
    return at.tail - at.head <= blockDim.x && at.edges <= 2 * BURST * blockDim.x;
}

// Runs from the level in queue[head:tail] until no node is left or `stop_level` is next.
KERNEL traverse(const unsigned* offsets, const int* successors, int* waiting, int* levels, int* queue,
                Piece* pieces, Scratch* scratch, unsigned piece_size, unsigned head, unsigned tail,
                unsigned level, unsigned stop_level) {
    const Graph graph{offsets, successors, waiting, levels, queue, pieces, piece_size};
    WholeGrid grid{scratch->grid_tallies, 0};
    OneBlock block{scratch->block_tallies, 0};
    Progress at{head, tail, tail, level, 0, MANY, 0};
    while (goes_on(at, stop_level)) {
        if (!fits_one_block(at)) {
            run_round(grid, graph, at);
            continue;
        }
        // A block's barrier is much cheaper than the grid's, so one block runs a narrow stretch alone.
        if (blockIdx.x == 0) {
            while (goes_on(at, stop_level) && fits_one_block(at)) run_round(block, graph, at);
            if (threadIdx.x == 0) scratch->after_narrow_stretch = at;
        }
        grid.sync();
        at = scratch->after_narrow_stretch;
    }
    if (thread_in_grid() == 0) scratch->reached = at;
}

// Marks every node as unreached, and queues those that wait for nothing.
KERNEL seed(const int* waiting, int* levels, int* queue, unsigned* length, unsigned num_nodes) {
    const unsigned warp_start = (thread_in_grid() - lane()) * BURST;
    for (unsigned first = warp_start; first < num_nodes; first += threads_in_grid() * BURST) {
        int nodes[BURST];
#pragma unroll
        for (unsigned i = 0; i < BURST; ++i) {
            const unsigned node = first + i * WARP + lane();
            nodes[i] = NO_NODE;
            if (node >= num_nodes) continue;
            levels[node] = UNREACHED;
            if (waiting[node] == 0) nodes[i] = node;
        }
        append(nodes, queue, length);
    }
}

// Edge lists are read once, with __ldcs, so that they do not push the counters out of the L2 cache.
KERNEL count_ids(const int* ids, int* counts, unsigned length) {
    for (unsigned index = thread_in_grid(); index - lane() < length; index += threads_in_grid()) {
        const int node = index < length ? __ldcs(&ids[index]) : NO_NODE;
        const Peers peers(node);
        if (peers.leads()) atomicAdd(&counts[node], peers.count());
    }
}

// `offsets` comes with the rows' ends and leaves with their starts. A row's order is left to chance,
// which levels do not depend on.
KERNEL fill_rows(const int* src, const int* dst, int* offsets, int* successors, unsigned num_edges) {
    for (unsigned edge = thread_in_grid(); edge - lane() < num_edges; edge += threads_in_grid()) {
        const int row = edge < num_edges ? __ldcs(&src[edge]) : NO_NODE;
        const Peers peers(row);
        const unsigned end = peers.leads() ? atomicSub(&offsets[row], peers.count()) : 0;
        const unsigned slot = __shfl_sync(ALL_LANES, end, peers.leader()) - 1 - peers.rank();
        if (peers.holds_node) successors[slot] = __ldcs(&dst[edge]);
    }
}
