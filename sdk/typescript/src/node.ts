/** Imports one of Node's modules by a name that bundlers for other runtimes cannot see, and so do not try to resolve. */
export async function loadBuiltIn<Module>(specifier: `node:${string}`): Promise<Module> {
  return (await import(/* webpackIgnore: true */ /* @vite-ignore */ specifier)) as Module;
}
