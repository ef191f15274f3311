// The gradient sorts the tokens by id and adds each id's rows in their order, so it needs no atomics.
#include <lathe/kernel.hpp>
#include <numeric>

namespace lathe {
namespace {

// A frequent id would be one long chain of loads, so whole segments of the sorted tokens are added up first.
constexpr int segment = 64;

// `order` lists the tokens by id. `runs` holds the count of an id where its tokens start there, and 0 elsewhere.
struct Sorted {
    int32_t* order;
    int32_t* runs;
};

#ifdef LATHE_CUDA

// Each token counts those that sort before it. That is quadratic, but far less work than the step's products.
__global__ void __launch_bounds__(cuda::block_threads) rank_kernel(const int32_t* ids, int count, Sorted sorted) {
    __shared__ int32_t others[cuda::block_threads];
    const auto token = static_cast<int>(blockIdx.x * cuda::block_threads + threadIdx.x);
    const int32_t id = token < count ? ids[token] : 0;
    int below = 0, equal = 0, earlier = 0;
    for (int first = 0; first < count; first += cuda::block_threads) {
        const int mine = first + static_cast<int>(threadIdx.x);
        __syncthreads();
        others[threadIdx.x] = mine < count ? ids[mine] : INT32_MAX;
        __syncthreads();
        if (mine == token) {
            earlier = equal;
            for (unsigned i = 0; i < threadIdx.x; ++i) earlier += others[i] == id ? 1 : 0;
        }
        LATHE_UNROLL
        for (const int32_t other : others) {
            below += other < id ? 1 : 0;
            equal += other == id ? 1 : 0;
        }
    }
    if (token >= count) return;
    sorted.order[below + earlier] = token;
    sorted.runs[below + earlier] = earlier == 0 ? equal : 0;
}

void sort_tokens(const Call& call, const int32_t* ids, int count, Sorted sorted) {
    cuda::launch(call, rank_kernel, ceil_div(count, cuda::block_threads), cuda::block_threads, ids, count, sorted);
}

#else

void sort_tokens(const Call& /*call*/, const int32_t* ids, int count, Sorted sorted) {
    std::iota(sorted.order, sorted.order + count, 0);
    std::stable_sort(sorted.order, sorted.order + count, [ids](int a, int b) { return ids[a] < ids[b]; });
    std::fill_n(sorted.runs, count, 0);
    for (int place = 0, start = 0; place < count; ++place) {
        if (ids[sorted.order[place]] != ids[sorted.order[start]]) start = place;
        ++sorted.runs[start];
    }
}

#endif

void embedding_kernel(const Call& call) {
    const Array table = call.in(0), ids = call.in(1), y = call.out(0);
    for_row_packs(call, y.rows, y.columns, [=] LATHE_DEVICE(int64_t row, int64_t column, int count) {
        store(y, row * y.columns + column, count, load(table, ids.as<int32_t>()[row] * y.columns + column, count));
    });
}

void embedding_backward_kernel(const Call& call) {
    const Array dy = call.in(0), ids = call.in(1), addend = call.in(2), table = call.out(0);
    if (addend.data != table.data) {
        for_packs(call, table.size(), [=] LATHE_DEVICE(int64_t at, int count) {
            store(table, at, count, addend ? load(addend, at, count) : splat(0));
        });
    }
    const Array partial{call.workspace<float>(), f32, dy.rows / segment, dy.columns};
    int32_t* const lists = call.workspace<int32_t>() + partial.size();
    const Sorted sorted{lists, lists + dy.rows};
    sort_tokens(call, ids.as<int32_t>(), static_cast<int>(dy.rows), sorted);
    for_row_packs(call, partial.rows, dy.columns, [=] LATHE_DEVICE(int64_t index, int64_t column, int count) {
        const int32_t* tokens = sorted.order + index * segment;
        if (ids.as<int32_t>()[tokens[0]] != ids.as<int32_t>()[tokens[segment - 1]]) return;
        Pack<> total = splat(0);
        for (int i = 0; i < segment; ++i) total = total + load(dy, tokens[i] * dy.columns + column, count);
        store(partial, index * dy.columns + column, count, total);
    });
    for_row_packs(call, dy.rows, dy.columns, [=] LATHE_DEVICE(int64_t place, int64_t column, int count) {
        const int64_t end = place + sorted.runs[place];
        if (end == place) return;
        Pack<> total = splat(0);
        for (int64_t next = place; next < end;) {
            const bool whole = next % segment == 0 && next + segment <= end;
            total = total + (whole ? load(partial, next / segment * dy.columns + column, count)
                                   : load(dy, sorted.order[next] * dy.columns + column, count));
            next += whole ? segment : 1;
        }
        const int64_t at = ids.as<int32_t>()[sorted.order[place]] * dy.columns + column;
        store(table, at, count, load(table, at, count) + total);
    });
}

Survey sorting_space(const Signature& call) {
    const Type dy = call.input(0);
    return {.workspace = 4 * (dy.rows() / segment * dy.columns() + 2 * dy.rows())};
}

LATHE_PLUGIN(kernel({"embedding", embedding_kernel}),
             kernel({"embedding_backward", embedding_backward_kernel, sorting_space}));

}  // namespace
}  // namespace lathe
