/* The arithmetic of long double, for Rust, which holds each value as 16 opaque bytes. */
#include <string.h>

_Static_assert(sizeof(long double) == 16, "FI_LONG_DOUBLE has 16 bytes");

static long double load(const unsigned char *bytes)
{
	long double value;
	memcpy(&value, bytes, sizeof value);
	return value;
}

/* On x86 the last six bytes are padding, which must not carry stack contents to a peer. */
static void store(unsigned char *bytes, long double value)
{
	memset(bytes, 0, 16);
	memcpy(bytes, &value, __LDBL_MANT_DIG__ == 64 ? 10 : 16);
}

void rfabric_long_double_combine(unsigned char *result, const unsigned char *a, char operation, const unsigned char *b)
{
	long double x = load(a), y = load(b);
	store(result, operation == '+' ? x + y : operation == '-' ? x - y : x * y);
}

/* -1, 0 or 1; 2 if the values have no order. */
int rfabric_long_double_compare(const unsigned char *a, const unsigned char *b)
{
	long double x = load(a), y = load(b);
	return x < y ? -1 : x == y ? 0 : x > y ? 1 : 2;
}

void rfabric_long_double_from(unsigned char *result, double value)
{
	store(result, value);
}
