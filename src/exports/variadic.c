/* The two entry points that take a format: stable Rust cannot define them. Each formats its text
 * and hands it to Rust. */
#include <stdarg.h>
#include <stdio.h>

#define INTERNAL __attribute__((visibility("hidden")))

enum { MAX_TEXT = 4096 };

extern void rfabric_internal_log(const void *provider, unsigned level, unsigned subsystem, const char *function,
				 int line, const char *text);
extern int rfabric_internal_define(const void *provider, const char *name, unsigned type, const char *help);

#define FORMAT(text, format) do { \
	va_list arguments; \
	va_start(arguments, format); \
	if (format) \
		vsnprintf(text, sizeof text, format, arguments); \
	va_end(arguments); \
} while (0)

INTERNAL void rfabric_variadic_log(const void *provider, unsigned level, unsigned subsystem, const char *function,
				   int line, const char *format, ...)
{
	char text[MAX_TEXT] = "";
	FORMAT(text, format);
	rfabric_internal_log(provider, level, subsystem, function, line, text);
}

INTERNAL int rfabric_variadic_define(const void *provider, const char *name, unsigned type, const char *format, ...)
{
	char help[MAX_TEXT] = "";
	FORMAT(help, format);
	return rfabric_internal_define(provider, name, type, help);
}
