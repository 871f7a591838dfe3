pub mod catalog_writer;
