/* What MPI programs do. Each rank works with the one beside it, and checks what it gets.
 * usage: mpi TEST...      prints each test's name and ns
 *   pingpong   one way, 8 bytes
 *   rate       each message of 8 bytes, in windows of 64
 *   both       each message of 4 KiB, in windows of 64 in both directions at once
 *   fresh      one way, 1 MiB that the sender has just written and the receiver then reads
 *   allreduce  a sum of 8 bytes
 *   put        8 bytes, and a flush
 *   bulk       the same with 8 KiB, which no library injects
 *   halo       a step of a stencil, whose interior is computed while its edges of 32 KiB travel */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
		MPI_Abort(MPI_COMM_WORLD, 1); \
	} \
} while (0)

enum { WINDOW = 64, WORDS = (1 << 20) / 8, COLUMNS = 4096, ROWS = 8, EXPOSED = 8192 };
static const double WARM_S = 0.05, MEASURE_S = 0.2;

static int rank, ranks, peer;
static uint64_t *tx, *rx, *exposed, turn;
static MPI_Win window;

/* Each round returns how many operations it timed. */
static int pingpong(void)
{
	for (int way = 0; way < 2; way++) {
		tx[0] = ++turn;
		if (rank % 2 == way) {
			MPI_Send(tx, 1, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD);
		} else {
			MPI_Recv(rx, 1, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			CHECK(rx[0] == turn);
		}
	}
	return 2;
}

static int stream(int words, int sends, int receives)
{
	MPI_Request requests[2 * WINDOW];
	MPI_Status statuses[2 * WINDOW];
	int count = 0;
	turn++;
	for (int i = 0; receives && i < WINDOW; i++)
		MPI_Irecv(rx + i * words, words, MPI_UINT64_T, peer, 1, MPI_COMM_WORLD, &requests[count++]);
	if (receives)
		MPI_Send(NULL, 0, MPI_BYTE, peer, 2, MPI_COMM_WORLD);
	if (sends)
		MPI_Recv(NULL, 0, MPI_BYTE, peer, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; sends && i < WINDOW; i++) {
		tx[i * words] = turn + i;
		MPI_Isend(tx + i * words, words, MPI_UINT64_T, peer, 1, MPI_COMM_WORLD, &requests[count++]);
	}
	MPI_Waitall(count, requests, statuses);
	for (int i = 0; receives && i < WINDOW; i++)
		CHECK(rx[i * words] == turn + i);
	return count;
}

static int rate(void) { return stream(1, rank % 2 == 0, rank % 2); }
static int both(void) { return stream(512, 1, 1); }

static int fresh(void)
{
	for (int way = 0; way < 2; way++) {
		uint64_t value = ++turn, differences = 0, *restrict to = tx, *restrict from = rx;
		if (rank % 2 == way) {
			for (int i = 0; i < WORDS; i++)
				to[i] = value;
			MPI_Send(to, WORDS, MPI_UINT64_T, peer, 3, MPI_COMM_WORLD);
		} else {
			MPI_Recv(from, WORDS, MPI_UINT64_T, peer, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			for (int i = 0; i < WORDS; i++)
				differences |= from[i] ^ value;
			CHECK(!differences);
		}
	}
	return 2;
}

static int allreduce(void)
{
	tx[0] = ++turn;
	MPI_Allreduce(tx, rx, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
	CHECK(rx[0] == turn * ranks);
	return 1;
}

static int put_words(int words)
{
	tx[0] = ++turn;
	if (rank % 2 == 0) {
		MPI_Put(tx, words, MPI_UINT64_T, peer, 0, words, MPI_UINT64_T, window);
		MPI_Win_flush(peer, window);
	}
	return 1;
}

static int put(void) { return put_words(1); }
static int bulk(void) { return put_words(EXPOSED / 8); }

typedef double Row[COLUMNS];

static void relax(Row *restrict next, Row *restrict grid, int row)
{
	for (int i = 1; i < COLUMNS - 1; i++)
		next[row][i] = (grid[row - 1][i] + grid[row + 1][i] + grid[row][i - 1] + grid[row][i + 1]) / 4 + 1;
}

static int halo(void)
{
	static Row grids[2][ROWS + 2];
	Row *grid = grids[turn % 2], *next = grids[(turn + 1) % 2];
	int above = (rank + ranks - 1) % ranks, below = (rank + 1) % ranks;
	MPI_Request requests[4];
	MPI_Status statuses[4];
	grid[1][0] = grid[ROWS][0] = ++turn;
	MPI_Irecv(grid[0], COLUMNS, MPI_DOUBLE, above, 4, MPI_COMM_WORLD, &requests[0]);
	MPI_Irecv(grid[ROWS + 1], COLUMNS, MPI_DOUBLE, below, 5, MPI_COMM_WORLD, &requests[1]);
	MPI_Isend(grid[ROWS], COLUMNS, MPI_DOUBLE, below, 4, MPI_COMM_WORLD, &requests[2]);
	MPI_Isend(grid[1], COLUMNS, MPI_DOUBLE, above, 5, MPI_COMM_WORLD, &requests[3]);
	for (int row = 2; row < ROWS; row++)
		relax(next, grid, row);
	MPI_Waitall(4, requests, statuses);
	CHECK(grid[0][0] == turn && grid[ROWS + 1][0] == turn);
	relax(next, grid, 1);
	relax(next, grid, ROWS);
	return 1;
}

/* Rank 0 finds how many rounds fill the time, and tells the others. */
static double measure(int (*round)(void))
{
	double spent = 0, operations = 0;
	for (long rounds = 1, is_warm = 0; rounds;) {
		MPI_Barrier(MPI_COMM_WORLD);
		double began = MPI_Wtime();
		operations = 0;
		for (long i = 0; i < rounds; i++)
			operations += round();
		spent = MPI_Wtime() - began;
		long were_warm = is_warm;
		is_warm = spent >= WARM_S && rounds > 1;
		rounds = were_warm ? 0 : is_warm ? rounds * MEASURE_S / spent + 1 : rounds * 2;
		MPI_Bcast(&rounds, 1, MPI_LONG, 0, MPI_COMM_WORLD);
	}
	return spent / operations * 1e9;
}

/* An open window makes some libraries poll more, so only this test has one. */
static double measure_put(int (*round)(void))
{
	MPI_Win_create(exposed, EXPOSED, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock_all(0, window);
	double figure = measure(round);
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);
	CHECK(rank % 2 == 0 || exposed[0] == turn);
	return figure;
}

int main(int argc, char **argv)
{
	static const struct { const char *name; int (*round)(void); } tests[] = {
		{ "pingpong", pingpong }, { "rate", rate }, { "both", both }, { "fresh", fresh },
		{ "allreduce", allreduce }, { "put", put }, { "bulk", bulk }, { "halo", halo }, { NULL, NULL },
	};
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	peer = rank ^ 1;
	tx = aligned_alloc(4096, 8 * WORDS), rx = aligned_alloc(4096, 8 * WORDS), exposed = aligned_alloc(4096, EXPOSED);
	CHECK(ranks % 2 == 0 && tx && rx && exposed);
	memset(tx, 1, 8 * WORDS), memset(rx, 2, 8 * WORDS), memset(exposed, 3, EXPOSED);
	for (int i = 1, test; i < argc; i++) {
		for (test = 0; tests[test].name && strcmp(tests[test].name, argv[i]); test++);
		CHECK(tests[test].name);
		int (*round)(void) = tests[test].round;
		double figure = round == put || round == bulk ? measure_put(round) : measure(round);
		if (!rank)
			printf("%s %.1f\n", argv[i], figure);
	}
	MPI_Finalize();
}
