/* The arithmetic of an average and of a health check, in one pass over the bytes.
 *
 * `twin.py` does the same with torch, and the two must agree bit for bit. So every product is rounded before
 * it is added: build this with -ffp-contract=off, as `building.py` does. Most loops are plain C for the
 * compiler to vectorise. On x86 they are compiled three times, and the processor decides which copy runs.
 */

#define _FILE_OFFSET_BITS 64
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel needs little-endian numbers, each rounded to its own type"
#endif

#define INLINE static inline __attribute__((always_inline))
/* The sums of this many numbers stay in the fastest cache while each input is added to them. */
#define BLOCK 512
#define EACH for (size_t i = 0; i < BLOCK; i++)

/* `kernel.py` has the same lists. */
enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
enum { FINITE, MINUS_INFINITY, PLUS_INFINITY, NOT_A_NUMBER };
static const size_t SIZE[] = {2, 2, 4, 8};

INLINE float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

/* These choose by masks, since compilers do not vectorise a branch with arithmetic in it. */
INLINE float from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7FFF, subnormal = -(uint32_t)(magnitude < 0x400);
    uint32_t normal = (magnitude << 13) + (magnitude < 0x7C00 ? 112 << 23 : 224 << 23);
    uint32_t small = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return from_bits((small & subnormal) | (normal & ~subnormal) | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t to_half(float x) {
    uint32_t magnitude = bits_of(x) & 0x7FFFFFFF, subnormal = -(uint32_t)(magnitude < 113 << 23);
    uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* Floats near 0.5 are as far apart as subnormal float16s, so this addition does the rounding. */
    uint32_t small = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t rounded = (small & subnormal) | (normal & ~subnormal);
    return (magnitude > 255 << 23 ? 0x7E00 : rounded > 0x7C00 ? 0x7C00 : rounded) | (bits_of(x) >> 16 & 0x8000);
}

/* The result is in the upper half. */
INLINE uint32_t to_bfloat(float x) {
    return x != x ? 0x7FC00000 : bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1);
}

/* From the even places' numbers and then the odd places'. Unlike numbers in order, these need no shuffling. */
INLINE void join_bfloats(void *out, const float *in) {
    typedef uint32_t Pair __attribute__((aligned(1), may_alias));
    for (size_t i = 0; i < BLOCK / 2; i++)
        ((Pair *)out)[i] = to_bfloat(in[i]) >> 16 | (to_bfloat(in[BLOCK / 2 + i]) & 0xFFFF0000);
}

/* A float64 as a float32 whose last bit says that more was cut off. Rounding that again is as good as once. */
INLINE float rounded_to_odd(double x) {
    float nearest = (float)x;
    return from_bits((bits_of(nearest) - (fabs(nearest) > fabs(x))) | (nearest != x));
}

/* A short last block is filled up with bytes of 1, which make a tiny number in every type, and not zero. */
INLINE const void *block_at(const char *data, size_t at, size_t count, int type, double *last) {
    if (count - at >= BLOCK) return data + at * SIZE[type];
    return memcpy(memset(last, 1, BLOCK * SIZE[type]), data + at * SIZE[type], (count - at) * SIZE[type]);
}

/* As signed integers the positive floats are in order, and as unsigned ones the negative come last. */
#define SCAN(BITS, INFINITE) { \
    typedef uint##BITS##_t Bits __attribute__((aligned(1), may_alias)); \
    const Bits *in = data, sign = (Bits)1 << (BITS - 1); \
    int##BITS##_t positive = 0; \
    uint##BITS##_t negative = sign, zero = 0; \
    EACH { \
        positive = (int##BITS##_t)in[i] > positive ? (int##BITS##_t)in[i] : positive; \
        negative = in[i] > negative ? in[i] : negative; \
        zero += (Bits)(in[i] << 1) == 0; \
    } \
    *zeros += zero; \
    negative -= sign; \
    return positive > INFINITE || negative > INFINITE ? NOT_A_NUMBER \
        : positive == INFINITE ? PLUS_INFINITY : negative == INFINITE ? MINUS_INFINITY : FINITE; \
}

INLINE int scan_block(int type, const void *data, size_t *zeros) {
    const int infinite = type == FLOAT16 ? 0x7C00 : 0x7F80;
    if (type == FLOAT64) SCAN(64, 0x7FF0000000000000)
    if (type == FLOAT32) SCAN(32, 0x7F800000)
    SCAN(16, infinite)
}

INLINE int scan(int type, const char *data, size_t count, size_t *zeros) {
    int worst = FINITE;
    for (size_t at = 0; at < count; at += BLOCK) {
        double last[BLOCK];
        int found = scan_block(type, block_at(data, at, count, type, last), zeros);
        worst = found > worst ? found : worst;
    }
    return worst;
}

/* One mean. `types` has the output's type and then each input's. */
typedef struct {
    size_t inputs;
    const int *types;
    const double *factors;
    double divisor;
} Formula;

typedef union { float singles[BLOCK]; double doubles[BLOCK]; } Sums;
typedef void Narrow(uint16_t *out, const float *in);
/* Sums a block of inputs that share a type, each times its factor if there are `factors`, or else the sum times
 * the one factor that they share. Of bfloat16 it gives the even places' sums first, and then the odd places'. */
typedef void Sum(const Formula *, const double *factors, const char *const *rows, size_t at, Sums *);

/* The general way: any types, an input at a time. Sums start from -0, since 0 would turn a -0 into +0. */
INLINE void sum_each(const Formula *formula, const char *const *rows, size_t at, size_t count, int is_double,
                     Sums *sums, double *low, double *high) {
    if (is_double) EACH sums->doubles[i] = -0.0; else EACH sums->singles[i] = -0.0f;
    for (size_t row = 0; row < formula->inputs; row++) {
        const int type = formula->types[row + 1];
        const double factor = formula->factors[row];
        float floats[BLOCK];
        double doubles[BLOCK], last[BLOCK];
        const uint16_t *in = block_at(rows[row], at, count, type, last);
        if (type == FLOAT16) EACH floats[i] = from_half(in[i]);
        else if (type == BFLOAT16) EACH floats[i] = from_bits((uint32_t)in[i] << 16);
        else if (type == FLOAT32) memcpy(floats, in, sizeof floats);
        if (!is_double) {
            EACH sums->singles[i] += floats[i] * (float)factor;
            continue;
        }
        if (type == FLOAT64) memcpy(doubles, in, sizeof doubles); else EACH doubles[i] = floats[i];
        EACH sums->doubles[i] += doubles[i] * factor;
        if (low && !row) EACH low[i] = high[i] = doubles[i];
        if (low) EACH low[i] = low[i] < doubles[i] ? low[i] : doubles[i];
        if (low) EACH high[i] = high[i] > doubles[i] ? high[i] : doubles[i];
    }
}

INLINE int mean(const Formula *formula, const char *const *rows, char *out, size_t count, Sum sum, Narrow narrow) {
    const int target = formula->types[0], *types = formula->types + 1;
    int widest = FLOAT16, alike = 1, equal = 1, worst = FINITE;
    for (size_t row = 0; row < formula->inputs; row++) {
        widest = types[row] > widest ? types[row] : widest;
        alike &= types[row] == types[0];
        equal &= formula->factors[row] == formula->factors[0];
    }
    /* The sum is one size wider than the inputs. float64 has no wider type, and is held between them instead. */
    const int is_double = widest >= FLOAT32 || target >= FLOAT32, bounded = widest == FLOAT64;
    const int is_quick = sum && alike && !bounded && (widest == FLOAT32 || target == widest);
    /* Equal factors are a power of two, so applying one at the end gives the same bits, short of overflow. */
    int is_scaled = !(is_quick && equal);
    _Alignas(64) Sums sums;
    _Alignas(64) double low[BLOCK], high[BLOCK], last[BLOCK];

    for (size_t at = 0; at < count;) {
        const int is_short = count - at < BLOCK;
        is_scaled |= is_short;
        if (is_quick && !is_short) sum(formula, is_scaled ? formula->factors : NULL, rows, at, &sums);
        else sum_each(formula, rows, at, count, is_double, &sums, bounded ? low : NULL, high);
        const double divisor = formula->divisor;
        if (divisor != 1 && is_double) EACH sums.doubles[i] /= divisor;
        else if (divisor != 1) EACH sums.singles[i] /= (float)divisor;
        if (bounded) EACH sums.doubles[i] = sums.doubles[i] < low[i] ? low[i] : sums.doubles[i];
        if (bounded) EACH sums.doubles[i] = sums.doubles[i] > high[i] ? high[i] : sums.doubles[i];

        _Alignas(64) float rounded[BLOCK];
        const float *floats = is_double ? rounded : sums.singles;
        void *block = is_short ? (void *)last : out + at * SIZE[target];
        if (target == FLOAT64) memcpy(block, sums.doubles, sizeof sums.doubles);
        else if (target == FLOAT32) EACH ((float *)block)[i] = sums.doubles[i];
        else if (is_double) EACH rounded[i] = rounded_to_odd(sums.doubles[i]);
        if (target == FLOAT16) narrow(block, floats);
        else if (target == BFLOAT16 && is_quick && !is_short && !is_double) join_bfloats(block, floats);
        else if (target == BFLOAT16) EACH ((uint16_t *)block)[i] = to_bfloat(floats[i]) >> 16;

        if (is_short) memcpy(out + at * SIZE[target], last, (count - at) * SIZE[target]);
        size_t zeros = 0;
        int found = scan_block(target, block, &zeros);
        if (found && !is_scaled) is_scaled = 1;
        else worst = found > worst ? found : worst, at += BLOCK;
    }
    return worst;
}

/* For one set of instructions. `mean` writes the mean of `count` numbers from each row.
 * `scan` adds to `zeros` how many numbers are 0 or -0. Both return the worst. */
#define FUNCTIONS(NAME, TARGET, SUM, NARROW) \
    TARGET int mean_##NAME(const Formula *formula, const char *const *rows, char *out, size_t count) { \
        return mean(formula, rows, out, count, SUM, NARROW); \
    } \
    TARGET int scan_##NAME(int type, const char *data, size_t count, size_t *zeros) { \
        return scan(type, data, count, zeros); \
    }

static void narrow_plain(uint16_t *out, const float *in) { EACH out[i] = to_half(in[i]); }
FUNCTIONS(plain, , NULL, narrow_plain)

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX512 __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512vl")))

/* The quick way: the sums stay in eight registers while every input is added to them. */
#define SUM(VECTOR, FIELD, IN, LOAD, PLACE) { \
    typedef __typeof__(*sums->FIELD) Wide; \
    const size_t lanes = sizeof(VECTOR) / sizeof(Wide); \
    const Wide shared = factors ? 1 : formula->factors[0]; \
    for (size_t i = 0; i < BLOCK; i += 8 * lanes) { \
        VECTOR total[8]; \
        EIGHT total[k] = -(VECTOR){0}; \
        for (size_t row = 0; row < formula->inputs; row++) { \
            const IN *in = (const IN *)rows[row] + at + i; \
            EIGHT if (k * lanes * sizeof(IN) % 64 == 0) __builtin_prefetch((const char *)(in + k * lanes) + 512); \
            if (factors) EIGHT total[k] += LOAD(in, k) * (Wide)factors[row]; \
            else EIGHT total[k] += LOAD(in, k); \
        } \
        EIGHT *(VECTOR *)(sums->FIELD + (PLACE)) = total[k] * shared; \
    } \
}
#define IN_ORDER i + k * lanes
#define EVEN_FIRST k % 2 * BLOCK / 2 + i / 2 + k / 2 * lanes
#define EIGHT _Pragma("GCC unroll 8") for (size_t k = 0; k < 8; k++)
#define X86_FUNCTIONS(NAME, TARGET, BITS) \
    TARGET static void sum_##NAME(const Formula *formula, const double *factors, const char *const *rows, \
                                  size_t at, Sums *sums) { \
        if (formula->types[1] == FLOAT16) SUM(__m##BITS, singles, uint16_t, HALVES_##BITS, IN_ORDER) \
        else if (formula->types[1] == BFLOAT16) SUM(__m##BITS, singles, uint16_t, BFLOATS_##BITS, EVEN_FIRST) \
        else SUM(__m##BITS##d, doubles, float, FLOATS_##BITS, IN_ORDER) \
    } \
    FUNCTIONS(NAME, TARGET, sum_##NAME, narrow_f16c)

/* Each widens the numbers for the register `k`. Two registers share the even and the odd bfloat16s of one load. */
#define HALVES_256(in, k) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(in + k * 8)))
#define BFLOATS_256(in, k) HALF_OF(__m256, ((const Pairs256 *)in)[k / 2], k)
#define FLOATS_256(in, k) _mm256_cvtps_pd(_mm_loadu_ps(in + k * 4))
#define HALVES_512(in, k) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(in + k * 16)))
#define BFLOATS_512(in, k) HALF_OF(__m512, ((const Pairs512 *)in)[k / 2], k)
#define FLOATS_512(in, k) _mm512_cvtps_pd(_mm256_loadu_ps(in + k * 8))
#define HALF_OF(VECTOR, pairs, k) (k % 2 ? (VECTOR)(pairs & 0xFFFF0000) : (VECTOR)(pairs << 16))
typedef uint32_t Pairs256 __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t Pairs512 __attribute__((vector_size(64), aligned(1), may_alias));

AVX2 static void narrow_f16c(uint16_t *out, const float *in) {
    for (size_t i = 0; i < BLOCK; i += 8) _mm_storeu_si128((void *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(in + i), 0));
}
X86_FUNCTIONS(avx2, AVX2, 256)
X86_FUNCTIONS(avx512, AVX512, 512)
#endif

typedef struct { int64_t offset; char *row; int fd, type, keeps_crc, scans, worst; uint32_t crc; size_t zeros; } Read;
typedef struct { const Formula *formula; const char *const *rows; char *out; int worst; } Mean;

/* Reads the inputs in steps so small that their bytes are still in the processor's cache for the checksum and
 * for every mean. From Python, so many calls would cost more than they save. Returns 0 if a read falls short. */
int stream(__typeof__(mean_plain) mean_of, __typeof__(scan_plain) scan_of, uint32_t crc(uint32_t, const char *, size_t),
           Read *reads, Mean *means, size_t inputs, size_t outputs, size_t count, size_t step) {
    for (size_t at = 0; at < count; at += step) {
        const size_t n = count - at < step ? count - at : step;
        for (Read *in = reads; in < reads + inputs; in++) {
            const size_t size = n * SIZE[in->type];
            if (pread(in->fd, in->row, size, in->offset + at * SIZE[in->type]) != (ssize_t)size) return 0;
            if (in->keeps_crc) in->crc = crc(in->crc, in->row, size);
            int found = in->scans ? scan_of(in->type, in->row, n, &in->zeros) : FINITE;
            in->worst = found > in->worst ? found : in->worst;
        }
        for (Mean *each = means; each < means + outputs; each++) {
            int found = mean_of(each->formula, each->rows, each->out + at * SIZE[each->formula->types[0]], n);
            each->worst = found > each->worst ? found : each->worst;
        }
    }
    return 1;
}

/* The sets of instructions that this processor has, the fastest first. */
const char *instructions(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C)
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") ? "avx512 avx2 plain" : "avx2 plain";
#endif
    return "plain";
}
